# Raiffa's oil wildcatter (Decision Analysis, 1968), in thousands of dollars.
unknowns:
  oil: {dry: 0.5, wet: 0.3, soaking: 0.2}
tests:
  seismic:
    about: oil
    cost: 10
    outcomes:
      dry:     {none: 0.6, open: 0.3, closed: 0.1}
      wet:     {none: 0.3, open: 0.4, closed: 0.3}
      soaking: {none: 0.1, open: 0.4, closed: 0.5}
decisions:
  drill:
    payoff: {oil: {dry: -70, wet: 50, soaking: 200}}
  leave:
    payoff: 0

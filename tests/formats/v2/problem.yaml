# Whether to replace a gearbox. Its wear shows only through four signs, which a glance shows poorly and a gauge exactly.
unknowns:
  worn: {yes: 0.15, no: 0.85}
  noise:
    given: worn
    probabilities:
      yes: {present: 0.8, absent: 0.2}
      no: {present: 0.2, absent: 0.8}
  heat:
    given: worn
    probabilities:
      yes: {present: 0.7, absent: 0.3}
      no: {present: 0.25, absent: 0.75}
  vibration:
    given: worn
    probabilities:
      yes: {present: 0.85, absent: 0.15}
      no: {present: 0.3, absent: 0.7}
  debris:
    given: worn
    probabilities:
      yes: {present: 0.65, absent: 0.35}
      no: {present: 0.1, absent: 0.9}
tests:
  glance at noise: &glance
    about: noise
    cost: 0.2
    outcomes:
      present: {seen: 0.75, unseen: 0.25}
      absent: {seen: 0.25, unseen: 0.75}
  glance at heat: {<<: *glance, about: heat, cost: 0.3}
  glance at vibration: {<<: *glance, about: vibration, cost: 0.15}
  glance at debris: {<<: *glance, about: debris, cost: 0.3}
  gauge noise: {about: noise, cost: 1.0}
  gauge heat: {about: heat, cost: 0.6}
  gauge vibration: {about: vibration, cost: 1.2}
  gauge debris: {about: debris, cost: 0.9}
decisions:
  replace:
    payoff: {worn: {yes: 100, no: -100}}
  keep:
    payoff: 0

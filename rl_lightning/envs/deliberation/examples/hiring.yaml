# Four applicants, of whom one may be hired. A cheap interview is unreliable, and a trial week must come after it.
unknowns:
  first:  {poor: 0.4, fair: 0.4, great: 0.2}
  second: {poor: 0.5, fair: 0.2, great: 0.3}
  third:  {poor: 0.3, fair: 0.6, great: 0.1}
  fourth: {poor: 0.45, fair: 0.4, great: 0.15}
tests:
  interview first: &interview
    about: first
    cost: 1
    outcomes:
      poor:  {pass: 0.35, fail: 0.65}
      fair:  {pass: 0.55, fail: 0.45}
      great: {pass: 0.75, fail: 0.25}
  interview second: {<<: *interview, about: second}
  interview third:  {<<: *interview, about: third}
  interview fourth: {<<: *interview, about: fourth}
  try first:  {about: first, cost: 6, after: [interview first]}
  try second: {about: second, cost: 8, after: [interview second]}
  try third:  {about: third, cost: 4, after: [interview third]}
  try fourth: {about: fourth, cost: 5, after: [interview fourth]}
decisions:
  hire first:  {payoff: {first: &worth {poor: -120, fair: 10, great: 100}}}
  hire second: {payoff: {second: *worth}}
  hire third:  {payoff: {third: *worth}}
  hire fourth: {payoff: {fourth: *worth}}
  hire nobody: {payoff: 0}

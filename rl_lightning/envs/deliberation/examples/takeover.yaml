# Whether to buy a firm, whose worth is a sum of nine parts. Each part can be audited.
unknowns:
  accounts: {sound: 0.6, weak: 0.4}
  patents: {sound: 0.4, weak: 0.6}
  customers: {sound: 0.7, weak: 0.3}
  lawsuits: {sound: 0.5, weak: 0.5}
  machines: {sound: 0.35, weak: 0.65}
  staff: {sound: 0.55, weak: 0.45}
  suppliers: {sound: 0.65, weak: 0.35}
  software: {sound: 0.45, weak: 0.55}
  permits: {sound: 0.5, weak: 0.5}
tests:
  audit accounts: {about: accounts, cost: 1.2}
  audit patents: {about: patents, cost: 1.5}
  audit customers: {about: customers, cost: 0.6}
  audit lawsuits: {about: lawsuits, cost: 0.9}
  audit machines: {about: machines, cost: 0.4}
  audit staff: {about: staff, cost: 0.5}
  audit suppliers: {about: suppliers, cost: 0.3}
  audit software: {about: software, cost: 1.1}
  audit permits: {about: permits, cost: 0.8}
decisions:
  buy:
    payoff:
      - -270
      - accounts: {sound: 60, weak: 0}
      - patents: {sound: 90, weak: 0}
      - customers: {sound: 40, weak: 0}
      - lawsuits: {sound: 70, weak: 0}
      - machines: {sound: 30, weak: 0}
      - staff: {sound: 50, weak: 0}
      - suppliers: {sound: 20, weak: 0}
      - software: {sound: 80, weak: 0}
      - permits: {sound: 40, weak: 0}
  walk away:
    payoff: 0

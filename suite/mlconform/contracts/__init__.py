"""The contracts: one folder each, with its spec, protocol, oracle, smoke call and checks."""

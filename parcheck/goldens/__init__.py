"""Golden files and their store. The name is plural, as `parcheck.golden` is the public call."""

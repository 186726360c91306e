"""The short conformance suite of `fourfold doctor`, and the process that runs it on one device."""

"""Types, ops and verifiers, and the upstream ops that xDSL lacks."""

"""The first calls of an expression, which the arrays' own library takes while our set-up would cost more."""

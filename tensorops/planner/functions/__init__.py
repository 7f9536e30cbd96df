"""From a function's statements to a program. docs/functions.md follows a function through these modules."""

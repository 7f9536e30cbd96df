"""A whole function as one plan. These modules are imported when the first function is planned."""

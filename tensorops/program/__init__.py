"""A program: steps over one arena, as plain data and bound to a device."""

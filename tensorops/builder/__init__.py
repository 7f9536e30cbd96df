"""From a specification and options to compiled code: placing, building and tuning."""

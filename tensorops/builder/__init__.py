"""Operations, preferences, plans and the plan cache."""

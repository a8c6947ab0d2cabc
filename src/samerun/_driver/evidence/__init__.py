"""Views of records that several rules, and the replay's plan, share. Pure functions, like the rules."""

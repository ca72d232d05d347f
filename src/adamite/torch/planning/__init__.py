"""Which engine steps each parameter, and the check before every step that this still holds."""

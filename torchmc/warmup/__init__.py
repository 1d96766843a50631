"""The stages that take chains from dispersed starts to frozen tuning."""

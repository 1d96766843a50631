"""The sampling phase: frozen chains run until the monitor is content, and their draws are judged."""

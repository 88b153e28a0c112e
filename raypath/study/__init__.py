"""What a user asks for: settings, the cohort table and its splits."""

"""Small tools that every layer uses. They know nothing of A2C."""

"""Every built-in metric, declared once, where it can be read without importing its library."""

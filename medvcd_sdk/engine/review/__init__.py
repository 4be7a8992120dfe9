"""What the engine does for a method's Reviewer: it asks side questions, and takes tokens back."""

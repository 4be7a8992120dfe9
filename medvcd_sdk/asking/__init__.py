"""From questions to answers under one method: prompts, batches, shared prefixes and choices."""

"""The types that the stages share: ops, node facts, guards and reasons."""

"""The adopt, audit, certify and copy operations."""

"""Archive formats, which list and extract their members. `discovery.archive_members` selects among them."""

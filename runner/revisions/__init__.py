"""Git revisions as checkouts of their own, which leave the user's repository as it is."""

"""What each command measures next. session.py is the one life of a run that they all go through."""

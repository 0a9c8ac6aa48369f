"""Running a command under the recorder, with the user's files protected."""

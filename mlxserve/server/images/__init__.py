"""Takes the images of a request from their base64 to the tiles that the vision tower reads."""

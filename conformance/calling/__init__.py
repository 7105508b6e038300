"""Running a kernel on given inputs, plainly or in a mode that tries it."""

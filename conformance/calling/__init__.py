"""Running a kernel on given inputs, plainly or in a manner that tries it."""

"""Operations, each with a signature, a reference, inputs and an acceptance rule."""

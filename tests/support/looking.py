"""What a reader of a page can really see."""


def is_uncovered(part):
    """Its middle is on the screen, with nothing else on top."""
    return part.evaluate(
        """part => {
            const box = part.getBoundingClientRect();
            const top = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
            return part.contains(top);
        }"""
    )

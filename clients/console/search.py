"""Turn what is typed in a search box into a glob that the admin API takes. No I/O."""

LONGEST_SEARCH = 256


def search_glob(text: str) -> str | None:
    """For the ids that contain the text, in any letter case. Only * is a wildcard."""

    def part(character: str) -> str:
        cases = {each for each in (character.lower(), character.upper()) if len(each) == 1}
        if character.isalpha() or character in "?[":
            return f"[{''.join(sorted({character, *cases}))}]"
        return character

    text = text.strip()[:LONGEST_SEARCH]
    return f"*{''.join(map(part, text))}*" if text else None

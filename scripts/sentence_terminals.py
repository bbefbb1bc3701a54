"""Prints csrc/api/sentence_terminals.h, from the Unicode data that the regex package carries."""

import re
import sys
from importlib.metadata import metadata

import regex  # type: ignore[import-untyped]


def main() -> None:
    version = re.findall(r"supports Unicode (\d+\.\d+)", str(metadata("regex")))[0]
    everything = "".join(map(chr, range(sys.maxunicode + 1)))
    runs = regex.finditer(r"\p{Sentence_Terminal}+", everything)
    entries = [f"{{0x{run.start():05x}, 0x{run.end() - 1:05x}}}," for run in runs]
    print(f"// The characters with the property Sentence_Terminal in Unicode {version}.")
    print("// scripts/sentence_terminals.py generates this file.")
    print("#pragma once\n\nnamespace sfi {\n\n// Each range includes its last code point.")
    print("constexpr char32_t kSentenceTerminals[][2] = {")
    for i in range(0, len(entries), 4):
        print("   ", *entries[i : i + 4])
    print("};\n\n}  // namespace sfi")


if __name__ == "__main__":
    main()

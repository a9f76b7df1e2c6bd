"""Whether a file's own words put its wavelengths in air or in vacuum. The two differ by 83 km/s."""

import re
from collections.abc import Iterable

_MEDIUM = r"\b(air|vac)(?:uum|uo)?\b(?! ?(?:mass|temp|press|glow|humid|vessel|pump|tank|gauge|chamber))"
_ON_TOPIC = re.compile(r"wave|lambda|λ|medium|scale|angstr|å|frame|airorvac|conver|\bair ?(to|2) ?vac")
_SWITCH = re.compile(rf".*{_MEDIUM}[a-z ]{{0,24}}[=:]\s*'?(?:(t|true|y|yes|1|on)|(f|false|n|no|0|off|none))\b")
_CONVERSION = re.compile(rf"(?:\b(?:to|into)\b|2|->|→)\s*(?:the |standard )?{_MEDIUM}|{_MEDIUM}[ -](?:correct|conver)")
_DONE = re.compile(r"converted|corrected|transformed|shifted|applied|done|performed|changed|moved")
_NOT_DONE = re.compile(
    r"\b(not?|never|without|un[a-z]+ed|convert|correct|apply|must|should|needs?|to be|before|if)\b|n't"
)
_NEGATED = re.compile(rf"\b(?:not|no|never|rather than|instead of)(?: in)? {_MEDIUM}")
_SHORT_LINE_WORDS = 3


def says_air(lines: Iterable[str]) -> bool | str | None:
    """True for air, False for vacuum, None if ``lines`` do not say, and the words themselves if they are ambiguous.

    A conversion that was done outranks what was said before it. One that is still to do names the other medium.
    """
    verdicts: set[bool] = set()
    words, is_open = [], False
    for line in lines:
        text = line.lower().replace("_", " ")
        is_about = _ON_TOPIC.search(text) or len(re.findall(r"[a-z]+", text)) <= _SHORT_LINE_WORDS
        text = re.sub(r"airorvac|air ?(or|/) ?vac(uum)?(?=\s*[=:])", "", text)
        text = re.sub(r"(air|vac)(?:to|2)(air|vac)", r"\1 to \2", re.sub(r"(wave|lambda)(air|vac)", r"\1 \2", text))
        if not is_about or not re.search(_MEDIUM, text):
            continue
        words.append(line.strip(" #!%\\\t"))
        if switch := _SWITCH.search(text):
            verdicts.add((switch[1] == "air") == bool(switch[2]))
            continue
        for clause in re.split(r"[;,()]|\. |\bbut\b", text):
            if conversion := _CONVERSION.search(clause):
                to_air = "air" in conversion.groups()
                if _NOT_DONE.search(clause):
                    verdicts.add(not to_air)
                elif _DONE.search(clause):
                    verdicts = {to_air}
                else:
                    is_open = True
                continue
            verdicts |= {medium != "air" for medium in _NEGATED.findall(clause)}
            verdicts |= {medium == "air" for medium in re.findall(_MEDIUM, _NEGATED.sub("", clause))}
    if len(verdicts) == 1:
        return verdicts.pop()
    return " / ".join(words)[:120] if verdicts or is_open else None

"""A chat's history, which changes only when a reply is whole or the user asks."""


class Conversation:
    def __init__(self, system: str | None) -> None:
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._exchanges: list[tuple[str, str]] = []

    def __len__(self) -> int:
        return len(self._exchanges)

    def messages(self, question: str, *, in_place_of_last: bool = False) -> list[dict[str, str]]:
        messages = list(self._opening)
        for asked, answered in self._exchanges[: len(self) - in_place_of_last]:
            messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
        return [*messages, {"role": "user", "content": question}]

    def add(self, question: str, reply: str, *, in_place_of_last: bool = False) -> None:
        self._exchanges[len(self) - in_place_of_last :] = [(question, reply)]

    def last_question(self) -> str:
        return self._exchanges[-1][0]

    def forget_newest(self) -> None:
        del self._exchanges[-1:]

    def forget_oldest(self) -> None:
        del self._exchanges[:1]

    def forget_all(self) -> None:
        self._exchanges.clear()

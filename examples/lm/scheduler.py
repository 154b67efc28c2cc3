"""Continuous batching: which requests run in a step, and in which pages. It uses no JAX."""

import collections
import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(eq=False)
class Request:
    """A prompt and how to continue it. The fields from `output` on fill in as it is served."""

    prompt: Sequence[int]
    most_tokens: int
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0

    output: list[int] = dataclasses.field(default_factory=list)
    error: str | None = None
    done: bool = False
    pages: list[int] = dataclasses.field(default_factory=list)
    written: int = 0  # The tokens whose keys are in its pages, or are another request's to write.

    @property
    def unread(self) -> list[int]:
        return [*self.prompt, *self.output][self.written :]


class Scheduler:
    """Serves requests in order. Each reserves all its pages at once, so none is ever evicted."""

    def __init__(self, pages: int, page_size: int, batch: int, context: int) -> None:
        self.pages, self.page_size, self.batch, self.context = pages, page_size, batch, context
        # A step has one of these numbers of rows, so that few programs serve.
        self.sizes = (*(n for n in (1, 4) if n < batch), batch, 2 * batch, 8 * batch)
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Request] = []
        self.free = list(range(pages))
        self.users: collections.Counter[int] = collections.Counter()
        self.by_prefix: dict[tuple[int, ...], int] = {}  # The tokens up to a full page's end.
        self.peak_pages = self.shared_pages = 0

    def submit(self, request: Request) -> None:
        """Queues a request. One that could never run ends at once, with an `error`."""
        asked = f"its {len(request.prompt)} tokens and {request.most_tokens} new ones"
        if not request.prompt:
            request.error = "its prompt has no tokens"
        elif len(request.prompt) + request.most_tokens > self.context:
            request.error = f"{asked} exceed the model's context of {self.context}"
        elif (needed := self._pages_for(request)) > self.pages:
            request.error = f"{asked} need {needed} pages, and the pool has {self.pages}"
        request.done = request.error is not None or request.most_tokens < 1
        if not request.done:
            self.waiting.append(request)

    def plan(self) -> tuple[int, list[tuple[Request, int]]]:
        """Returns the next step's number of rows, and how many tokens each request reads in it."""
        while self.waiting and len(self.running) < self.batch and self._admit(self.waiting[0]):
            self.running.append(self.waiting.popleft())
        wanted = [len(request.unread) for request in self.running]
        least = min(n for n in self.sizes if n >= min(sum(wanted), self.batch))
        size = max(n for n in self.sizes if n == least or 3 * n <= 4 * sum(wanted))
        # Prompts are read in order, after all who decode, so a shared page is written before use.
        room, work = size, []
        for request, count in zip(self.running, wanted, strict=True):
            if room > 0:
                work.append((request, min(count, room)))
            room -= count
        return size, work

    def finish(self, request: Request) -> None:
        """Ends a request, and frees the pages that no other uses."""
        request.done = True
        self.running.remove(request)
        self.users.subtract(request.pages)
        freed = {page for page in request.pages if not self.users[page]}
        self.free += freed
        self.by_prefix = {key: page for key, page in self.by_prefix.items() if page not in freed}

    def _pages_for(self, request: Request) -> int:
        """The last new token is never read, and needs no room."""
        return -(-(len(request.prompt) + request.most_tokens - 1) // self.page_size)

    def _admit(self, request: Request) -> bool:
        # The prompt's last token is always read, since its logits are needed.
        ends = range(self.page_size, len(request.prompt), self.page_size)
        prefixes = [tuple(request.prompt[:end]) for end in ends]
        shared = [self.by_prefix[prefix] for prefix in prefixes if prefix in self.by_prefix]
        own = self._pages_for(request) - len(shared)
        if own > len(self.free):
            return False
        request.pages = shared + [self.free.pop() for _ in range(own)]
        request.written = len(shared) * self.page_size
        self.users.update(request.pages)
        self.by_prefix |= zip(prefixes, request.pages, strict=False)
        self.peak_pages = max(self.peak_pages, self.pages - len(self.free))
        self.shared_pages += len(shared)
        return True

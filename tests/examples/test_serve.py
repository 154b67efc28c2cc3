"""The serving example: its scheduler alone, and whole runs against each request alone."""

import codecs
import re

import numpy as np
import pytest

from examples.lm.scheduler import Request, Scheduler

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("seed", range(5))
def test_every_request_reads_its_own_tokens_from_its_pages(seed):
    rng, scheduler = np.random.default_rng(seed), Scheduler(40, page_size=4, batch=5, context=500)
    stems = [rng.integers(9, size=70).tolist() for _ in range(3)]
    requests = [
        Request(stems[i % 3][: rng.integers(1, 70)] + [i] * rng.integers(3), rng.integers(1, 20))
        for i in range(60)
    ]
    for request in requests:
        scheduler.submit(request)
    pool, mixed = np.full((40, 4), -1), False
    while scheduler.running or scheduler.waiting:
        rows, work = scheduler.plan()
        assert 0 < sum(count for _, count in work) <= rows
        assert {r for r in scheduler.running if r.output} <= {r for r, _ in work}
        mixed |= len({bool(r.output) for r, _ in work}) == 2
        for request, count in work:
            at = request.written + np.arange(count)
            pool[np.array(request.pages)[at // 4], at % 4] = request.unread[:count]
            request.written += count
        for request, _ in work:
            known = [*request.prompt, *request.output][: request.written]
            assert pool[request.pages].ravel()[: request.written].tolist() == known
            if not request.unread:
                request.output.append(rng.integers(9))
                if len(request.output) == request.most_tokens:
                    scheduler.finish(request)
    assert mixed
    assert scheduler.shared_pages > 0
    assert all(len(r.output) == r.most_tokens for r in requests)
    assert (sorted(scheduler.free), scheduler.by_prefix) == (list(range(40)), {})


@pytest.mark.parametrize(
    ("length", "message"),
    [(0, "no tokens"), (12, "need 4 pages, and the pool has 3"), (99, "context")],
)
def test_a_request_that_can_never_run_is_refused(length, message):
    scheduler, request = Scheduler(3, page_size=4, batch=2, context=50), Request([1] * length, 2)
    scheduler.submit(request)
    assert message in request.error
    assert request.done
    assert not scheduler.waiting


@pytest.mark.model
def test_each_request_gets_the_tokens_that_it_gets_alone():
    from examples import generate, serve
    from examples.lm import server

    model = generate.load(MODEL)._replace(end_tokens=frozenset())
    prompts = [model.encode(serve.PROMPTS[i]) for i in (0, 2, 3, 11)]
    sampled = {"most_tokens": 9, "temperature": 1.2, "top_p": 0.95, "seed": 7}
    requests = [Request(prompt, 6 + 3 * i) for i, prompt in enumerate(prompts)]
    drawn, alone, other = (Request(prompts[1], **sampled | {"seed": n}) for n in (7, 7, 8))
    engine = server.Server(model, pages=14, page_size=8, batch=3)
    for batch in ([*requests[:3], drawn, other, requests[3]], [alone]):
        list(engine.serve(batch))
    assert engine.scheduler.shared_pages >= 4
    assert drawn.output == alone.output != other.output
    assert server._layers._cache_size() <= len(engine.scheduler.sizes)
    for request in requests:
        steps = generate.generate(model, [request.prompt], request.most_tokens)
        assert request.output == [tokens[0] for tokens, _ in steps]


@pytest.mark.model
def test_command_line_goes_on_past_a_prompt_that_cannot_fit(tmp_path, capsys):
    from examples import serve

    file = tmp_path / "prompts.txt"
    file.write_text(f"One, two, three, four,\n{'word ' * 99}\nHello\n")
    options = "--model distilbert/distilgpt2 --pages 4 --tokens 3 --batch 2 --cache int8"
    serve.main([str(file), *options.split()])
    printed = capsys.readouterr()
    assert "[1] One, two, three, four, five, six" in printed.out
    assert "[3] Hello" in printed.out
    assert re.search(r"\[2\] is refused: .* the pool has 4", printed.err)
    assert re.search("2 of 3 .* tokens a second\ntime to first token.*\npeak pages: 2", printed.err)


@pytest.mark.model
def test_a_file_as_windows_saves_it(tmp_path):
    from examples import serve

    file = tmp_path / "prompts.txt"
    file.write_bytes(codecs.BOM_UTF8 + "Café one \r\n\r\ntwo".encode())
    assert serve.read_prompts(file) == ["Café one", "two"]
    file.write_text("Café", encoding="utf-16")
    with pytest.raises(ValueError, match="is not UTF-8"):
        serve.read_prompts(file)


@pytest.mark.model
@pytest.mark.parametrize(
    "line", ["a.txt --tokens 2 3", "--tokens 2 3 a.txt", "--top-p 0.5 a.txt --tokens 2 3"]
)
def test_the_file_may_stand_anywhere(line):
    from examples import serve

    args = serve._parse(serve._parser(), line.split())
    assert (args.file.name, args.tokens) == ("a.txt", [2, 3])


@pytest.mark.model
@pytest.mark.parametrize("line", ["--tokens x", "--tokens 2 x 3", "a.txt --tokens 2 x"])
def test_a_word_among_the_numbers(line, capsys):
    from examples import serve

    with pytest.raises(SystemExit):
        serve.main(line.split())
    assert "--tokens: x is not a number" in capsys.readouterr().err

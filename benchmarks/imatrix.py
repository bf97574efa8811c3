"""How fast an importance matrix is collected, beside the same model's prefill rate.

    python -m benchmarks.imatrix MODEL.gguf --text wiki.train.txt

The two are timed in turn, so that both meet the same load. Compilation is not timed.
"""

import argparse
import statistics
import time

import q7x2
from q7x2.inference.speed import measure_speed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sources", nargs="+", metavar="SOURCE")
    parser.add_argument("--text", required=True)
    parser.add_argument("--ctx", type=int, default=512)
    parser.add_argument("--chunks", type=int, default=2, help="in each round")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    print("| Model | Prefill, tokens/s | Collection, tokens/s | Ratio |\n|---|---|---|---|")
    for source in options.sources:
        model, tokenizer = q7x2.load(source), q7x2.load_tokenizer(source)
        chunks = q7x2.text_chunks(tokenizer, options.text, options.ctx, options.chunks)
        q7x2.collect_imatrix(model, chunks[:1])
        prefills, collections = [], []
        for _ in range(options.rounds):
            prefills.append(measure_speed(model, options.ctx, 1, repeats=1).prefill)
            start = time.perf_counter()
            q7x2.collect_imatrix(model, chunks)
            collections.append(chunks.size / (time.perf_counter() - start))
        prefill, collection = statistics.median(prefills), statistics.median(collections)
        print(f"| {model} | {prefill:.0f} | {collection:.0f} | {collection / prefill:.2f} |")


if __name__ == "__main__":
    main()

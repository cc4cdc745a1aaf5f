"""Runs in a contender's own environment: loads a model, then times the jobs that arrive on stdin.

Each loader returns a function `embed(texts, role, batch_size)`. A batch size of None is the library's default.
"""

import json
import sys
import time
from functools import partial


def load_vecpact(model, dtype=None):
    import vecpact

    embedder = vecpact.load(model["bundle"], dtype=dtype or model["dtype"])

    def embed(texts, role, batch_size):
        return embedder.embed(texts, role=role).vectors

    return embed


def load_sentence_transformers(model, **options):
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer(model["name"], device="cpu", **options)

    def embed(texts, role, batch_size):
        return encoder.encode(texts, prompt=model["prompts"][role], batch_size=batch_size or 32)

    return embed


def load_fastembed(model):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    # Use the model's ONNX file from the Hub, so that nothing comes from FastEmbed's own storage.
    source = ModelSource(hf=model["onnx"])
    TextEmbedding.add_custom_model("benchmark", PoolingType.MEAN, True, source, model["dimension"], "onnx/model.onnx")
    encoder = TextEmbedding("benchmark")
    encoder.model.tokenizer.enable_truncation(model["max_tokens"])

    def embed(texts, role, batch_size):
        prompted_texts = [model["prompts"][role] + text for text in texts]
        return list(encoder.embed(prompted_texts, batch_size=batch_size or 256))

    return embed


LOADERS = {
    "vecpact": load_vecpact,
    "vecpact, w8a8": partial(load_vecpact, dtype="w8a8"),
    # float32 is its default too, except for a checkpoint that is saved in bfloat16, which the next entry covers.
    "sentence-transformers": partial(load_sentence_transformers, model_kwargs={"dtype": "float32"}),
    "sentence-transformers, bf16": partial(load_sentence_transformers, model_kwargs={"dtype": "bfloat16"}),
    "sentence-transformers, OpenVINO": partial(load_sentence_transformers, backend="openvino"),
    "FastEmbed": load_fastembed,
}


def main():
    replies = sys.stdout
    sys.stdout = sys.stderr  # what a library prints must not mix with the replies
    contender_name, model_json = sys.argv[1:]
    embed = LOADERS[contender_name](json.loads(model_json))

    for job in map(json.loads, sys.stdin):
        seconds = []
        vectors = []
        for texts in job["calls"]:
            start = time.perf_counter()
            vectors.extend(embed(texts, job["role"], job["batch_size"]))
            seconds.append(time.perf_counter() - start)
        reply = {"seconds": seconds, "vectors": [vector.tolist() for vector in vectors]}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()

"""Synthetic files for every benchmark, in the publisher's format and in the download host's format."""

import csv
import hashlib
import io
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow
import pyarrow.parquet

ROW_COUNT = 20
PARQUET = "-00000-of-00001.parquet"
STORY_CLOZE = "storycloze/cloze_test_test__spring2016 - cloze_test_ALL_test.csv"


def encode_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def encode_csv(records):
    text = io.StringIO()
    csv.writer(text).writerows(records)
    return text.getvalue().encode()


def encode_parquet(rows):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def generate_questions(split, choice_count, question_count=ROW_COUNT):
    """Yield (index, question, choices, label). Only the correct choice starts with "correct"."""
    for index in range(question_count):
        label = index % choice_count
        choices = [
            f"{'correct' if choice_index == label else 'incorrect'} café {index}, no. {choice_index}"
            for choice_index in range(choice_count)
        ]
        yield index, f'Which of "these"\nfits {split} {index}?', choices, label


def make_keyed_row(stem, choices, keys, answer, id="q", **question):
    labelled_choices = [{"text": text, "label": key} for text, key in zip(choices, keys, strict=True)]
    return {"id": id, "question": {"stem": stem, "choices": labelled_choices, **question}, "answerKey": answer}


def _make_keyed_files(split, keys, column="question", **extra_fields):
    local_rows, hub_rows = [], []
    for index, question, choices, label in generate_questions(split, len(keys)):
        local_rows.append(make_keyed_row(question, choices, keys, keys[label], f"q{index}", **extra_fields))
        choice_columns = {"text": choices, "label": list(keys)}
        hub_rows.append(
            {"id": f"q{index}", column: question, "choices": choice_columns, "answerKey": keys[label], **extra_fields}
        )
    return encode_jsonl(local_rows), encode_parquet(hub_rows)


def _make_socialiqa_files(split):
    rows, labels = [], []
    for _, question, choices, label in generate_questions(split, 3):
        answers = dict(zip(("answerA", "answerB", "answerC"), choices, strict=True))
        rows.append({"context": "Sam left.", "question": question, **answers})
        labels.append(f"{label + 1}\n")
    hub_rows = [row | {"label": label} for row, label in zip(rows, labels, strict=True)]
    return encode_jsonl(rows), "".join(labels).encode(), encode_parquet(hub_rows)


def _make_hellaswag_files(split):
    local_rows, hub_rows = [], []
    for index, context_start, endings, label in generate_questions(split, 4):
        row = {"ind": index, "activity_label": "Rowing", "endings": endings}
        local_rows.append(row | {"ctx": f"{context_start} he", "label": label})
        context_fields = {"ctx_a": context_start, "ctx_b": "he", "source_id": f"activitynet~v_{index // 2}"}
        hub_rows.append(row | context_fields | {"ctx": f"{context_start}  he", "label": str(label)})
    return encode_jsonl(local_rows), encode_parquet(hub_rows)


def _make_mmlu_files(subject):
    """Return the CSV content and the hub rows of `subject`. Every subject has the same questions."""
    rows = list(generate_questions("test", 4, ROW_COUNT // 2))
    local_content = encode_csv([f" {question}", *choices, "ABCD"[label]] for _, question, choices, label in rows)
    return local_content, [
        {"question": question, "subject": subject, "choices": choices, "answer": label}
        for _, question, choices, label in rows
    ]


def _make_factor_file(domain):
    contradiction_columns = [f"contradiction_{choice_index}" for choice_index in range(3)]
    records = [["", "full_prefix", "doc_id", "completion", *contradiction_columns, "turncated_prefixes"]]
    for index in range(ROW_COUNT):
        prefix = f"On {domain} {index}:" + ["", " ", "\n"][index % 3]
        choices = [f"correct , and  {index} .", *(f"incorrect, {choice_index} {index}." for choice_index in range(3))]
        records.append([index, f"Earlier. {prefix}", index // 2, *choices, prefix])
    return encode_csv(records)


def make_claim_row(id, evidence, claim, label, page="Page"):
    return {"unique_id": id, "evidence": evidence, "claim": claim, "label": label, "page": page}


def _make_vitaminc_files():
    claims = [("correct .", "SUPPORTS"), ("later .", "SUPPORTS"), ("incorrect .", "REFUTES")]
    real_rows = [
        make_claim_row(f"{index}_{claim_index}", f"Evidence {index} .", claim, label, f"Page {index // 2}")
        for index in range(ROW_COUNT)
        for claim_index, (claim, label) in enumerate(claims)
    ]
    synthetic_row = make_claim_row("0_9", "Evidence 0 .", "synthetic .", "REFUTES") | {"revision_type": "synthetic"}
    hub_rows = [synthetic_row, *(row | {"revision_type": "real", "FEVER_id": ""} for row in reversed(real_rows))]
    return encode_jsonl(real_rows), encode_jsonl(hub_rows)


def make_trivia_row(question, judgements, improper=False):
    row = {"question": question, "golden_answer": "correct/alias", "improper": improper}
    for system, judgement in zip(("fid", "gpt35", "chatgpt", "gpt4", "newbing"), judgements, strict=True):
        row |= {f"answer_{system}": f" {system} says so", f"judge_{system}": judgement}
    return row


def make_benchmark_files():
    """Return the files by path in a data directory, and by repository and path on a download host."""
    local_files, hosted_files = {}, {}
    for split, stem, hub_split in (("train", "train", "train"), ("test", "dev", "validation")):
        for part, keys in (("Challenge", "ABCD"), ("Easy", "123")):
            name = f"arc/ARC-{part}-{split.title()}.jsonl"
            local_files[name], hosted_files[f"allenai/ai2_arc/ARC-{part}/{split}{PARQUET}"] = _make_keyed_files(
                split, keys
            )
        name = f"openbookqa/{split}.jsonl"
        remote_path = f"allenai/openbookqa/main/{split}{PARQUET}"
        local_files[name], hosted_files[remote_path] = _make_keyed_files(split, "ABCD", "question_stem")
        name = f"commonsenseqa/{stem}_rand_split.jsonl"
        remote_path = f"tau/commonsense_qa/data/{hub_split}{PARQUET}"
        local_files[name], hosted_files[remote_path] = _make_keyed_files(split, "ABCDE", question_concept="door")
        suffix = {"train": "da17dfc1120ed1ee", "test": "90bb85eab85fcfa8"}[split]
        remote_path = f"lighteval/siqa/data/{hub_split}-00000-of-00001-{suffix}.parquet"
        name = f"socialiqa/{stem}"
        local_files[f"{name}.jsonl"], local_files[f"{name}-labels.lst"], hosted_files[remote_path] = (
            _make_socialiqa_files(split)
        )
        name = f"hellaswag/hellaswag_{'train' if split == 'train' else 'val'}.jsonl"
        local_files[name], hosted_files[f"Rowan/hellaswag/data/{hub_split}{PARQUET}"] = _make_hellaswag_files(split)

    local_files["mmlu/test/anatomy_test.csv"], anatomy_rows = _make_mmlu_files("anatomy")
    local_files["mmlu/test/world_religions_test.csv"], religion_rows = _make_mmlu_files("world_religions")
    hosted_files[f"cais/mmlu/all/test{PARQUET}"] = encode_parquet(religion_rows + anatomy_rows)

    stories = [
        [f"s{index}", "One.", "Two.", "Three.", question, *endings, label + 1]
        for index, question, endings, label in generate_questions("test", 2)
    ]
    local_files[STORY_CLOZE] = encode_csv([[f"Column{choice_index}" for choice_index in range(8)], *stories])

    for domain in ("wiki", "news", "expert"):
        local_files[f"factor/{domain}_factor.csv"] = hosted_files[f"AI21Labs/factor/data/{domain}_factor.csv"] = (
            _make_factor_file(domain)
        )

    local_files["vitaminc/test_real.jsonl"], hosted_files["tals/vitaminc/test.jsonl"] = _make_vitaminc_files()

    trivia_rows = [make_trivia_row(f"Who is {index}?", [True, False, True, False, True]) for index in range(ROW_COUNT)]
    local_files["triviaqa/TQ.json"] = hosted_files["wangcunxiang/QA-Eval/EVOUNA/TQ.json"] = json.dumps(
        trivia_rows, indent=1
    ).encode()

    pairs = [
        {
            "knowledge": "Facts.",
            "question": f"Where is {index}?",
            "right_answer": "correct",
            "hallucinated_answer": "incorrect.",
        }
        for index in range(ROW_COUNT)
    ]
    local_files["halueval/qa_data.json"], hosted_files[f"pminervini/HaluEval/qa/data{PARQUET}"] = (
        encode_jsonl(pairs),
        encode_parquet(pairs),
    )
    return local_files, hosted_files


class BenchmarkServer(ThreadingHTTPServer):
    """Serves `files` on loopback at the hub's and GitHub's URLs, for a commit hash and never for a branch."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = files
        self.requests = []
        self.truncates_responses = False


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        on_github = any(self.path.startswith(f"/{owner}/") for owner in ("AI21Labs", "wangcunxiang"))
        repo_pattern = "/([^/]+/[^/]+)" if on_github else "/datasets/([^/]+/[^/]+)/resolve"
        match = re.fullmatch(repo_pattern + "/([0-9a-f]{40})/(.+)", self.path)
        content = self.server.files.get(f"{match[1]}/{match[3]}") if match else None
        if content is None:
            self.send_response(404)
            self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            return b""
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("X-Repo-Commit", match[2])
        self.end_headers()
        return content

    def do_GET(self):
        content = self.do_HEAD()
        self.wfile.write(content[: len(content) // 2] if self.server.truncates_responses else content)

    def log_message(self, *arguments):
        """Keep the access log out of test output."""

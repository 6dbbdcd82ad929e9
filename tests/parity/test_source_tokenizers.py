"""A run and its export tokenize, generate and stop as the source does in Transformers."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from source_tokenizers import (
    CHAT_CONFIG,
    CHAT_TEMPLATE,
    build_chat_tokenizer,
    build_llama_tokenizer,
    write_directory,
)
from support import small_config, write_rows
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import pretrax
from pretrax.data.chat import render_chat
from pretrax.data.framing import Frame
from pretrax.data.tasks.items import Item
from pretrax.data.tokenizer import for_prompts, load_tokenizer, vocabulary_of
from pretrax.evaluation.preferences import prompted_choice
from pretrax.evaluation.scoring import Scorer
from pretrax.exchange.tokenizer_files import write_tokenizer

TEXTS = [
    "The cat found the lamp.",
    " A Café 中文 [E1] cat [/E1] [SEP] Lamp2 [MASK]",
    "<s>cat</s> the <|im_start|>user\nlamp<|im_end|> <|tool|> a <extra_id_0> cat",
]
BERT_WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] the The cat a A café cafe Café 中 文 ##文 lamp ."
MESSAGES = [
    {"role": "user", "content": "Who found the lamp?"},
    {"role": "assistant", "content": "The cat"},
    {"role": "user", "content": "And the basket?"},
    {"role": "assistant", "content": "My aunt"},
]
IM_END, TOOL = 2, 3


def build_t5_tokenizer():
    pieces = ["<pad>", "</s>", "<unk>", "\u2581", "\u2581cat", "\u2581a", "<extra_id_0>"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(["<pad>", "</s>", "<unk>", "<extra_id_0>"])
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    return tokenizer


def assert_same_ids(directory):
    expected = hf.AutoTokenizer.from_pretrained(directory)(TEXTS)["input_ids"]
    tokenizer = for_prompts(load_tokenizer(directory))
    assert [tokenizer.encode(text).ids for text in TEXTS] == expected


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tokenize_chinese_chars": False},
        {"do_lower_case": False},
        {"strip_accents": False},
    ],
)
def test_vocab_txt_with_added_tokens_and_options(tmp_path, options):
    words = BERT_WORDS.split()
    (tmp_path / "vocab.txt").write_text("\n".join(words), encoding="utf-8")
    added_tokens = {token: len(words) + i for i, token in enumerate(["lamp2", "[E1]", "[/E1]"])}
    write_directory(
        tmp_path,
        tokenizer_config={"tokenizer_class": "BertTokenizer", **options},
        special_tokens_map={"additional_special_tokens": ["[E1]", "[/E1]"]},
        added_tokens=added_tokens,
    )
    assert_same_ids(tmp_path)


@pytest.mark.parametrize(
    ("build_tokenizer", "class_name", "options"),
    [
        (build_chat_tokenizer, "GPT2Tokenizer", {"add_prefix_space": True}),
        (build_chat_tokenizer, "PreTrainedTokenizerFast", {"add_prefix_space": True}),
        (build_chat_tokenizer, "PreTrainedTokenizerFast", {"split_special_tokens": True}),
        (build_chat_tokenizer, "TokenizersBackend", {"extra_special_tokens": ["[E1]"]}),
        (build_chat_tokenizer, "TokenizersBackend", {"extra_special_tokens": {"a_token": "[E1]"}}),
        (build_llama_tokenizer, "PreTrainedTokenizerFast", {}),
        (build_llama_tokenizer, "LlamaTokenizer", {"add_bos_token": False}),
        (build_llama_tokenizer, "LlamaTokenizer", {"legacy": True}),
        (build_llama_tokenizer, "LlamaTokenizer", {"add_prefix_space": False}),
        (build_t5_tokenizer, "T5Tokenizer", {"extra_ids": 1}),
    ],
)
def test_options_of_a_tokenizer_class(tmp_path, build_tokenizer, class_name, options):
    tokenizer = build_tokenizer()
    if class_name == "LlamaTokenizer":  # that class has no unknown token, only byte fallback
        tokenizer.model.unk_token = None
    config = {"tokenizer_class": class_name, **options}
    assert_same_ids(write_directory(tmp_path, tokenizer, tokenizer_config=config))


def test_roles_that_only_the_class_declares_survive_an_export(tmp_path):
    config = {"model_type": "gpt2", "bos_token_id": 1, "eos_token_id": IM_END}
    source = write_directory(tmp_path / "source", build_chat_tokenizer(), config=config)
    tokenizer = load_tokenizer(source)
    objective = small_config().build_objective(vocabulary_of(tokenizer))
    write_tokenizer(tmp_path / "export", tokenizer, objective, head=None)
    expected = hf.AutoTokenizer.from_pretrained(source).special_tokens_map
    exported = hf.AutoTokenizer.from_pretrained(tmp_path / "export").special_tokens_map
    assert exported == expected | {"pad_token": "<|endoftext|>"}


def test_named_templates_and_extra_tokens_survive_an_export(tmp_path):
    template = (
        "{% for m in messages %}\n  {% if m.role == 'user' %}{% continue %}{% endif %}\n"
        "{% generation %}{{ m | tojson }}{% endgeneration %}{{ image_token }}\n{% endfor %}"
    )
    source = hf.PreTrainedTokenizerFast(
        tokenizer_object=build_chat_tokenizer(),
        eos_token="<|im_end|>",
        extra_special_tokens={"image_token": "<é>"},
        chat_template={"default": template, "tool_use": CHAT_TEMPLATE},
    )
    source.save_pretrained(tmp_path / "source")
    tokenizer = load_tokenizer(tmp_path / "source")
    messages = [(message["role"], message["content"]) for message in MESSAGES]
    assert render_chat(tokenizer, messages) == source.apply_chat_template(MESSAGES, tokenize=False)

    objective = small_config().build_objective(vocabulary_of(tokenizer))
    write_tokenizer(tmp_path / "export", tokenizer, objective, head=None)
    exported = hf.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert exported.chat_template == source.chat_template
    assert exported.special_tokens_map == source.special_tokens_map | {"pad_token": "<|im_end|>"}


def test_trained_tokenizer_and_its_export_read_special_tokens_alike(tmp_path, run_of):
    model = pretrax.load(run_of(objective__name="mlm"))
    write_tokenizer(tmp_path, model.stored.tokenizer, model.objective, head=None)
    expected = hf.AutoTokenizer.from_pretrained(tmp_path)(TEXTS, add_special_tokens=False)
    assert model.frame.ids(TEXTS) == expected["input_ids"]
    assert {3, 4} <= set(expected["input_ids"][1])


def save_llama(directory, tokenizer, tokenizer_config):
    """Write a random Llama with `tokenizer` to `directory`, and return the model."""
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=128,
        initializer_range=0.3,
    )
    model = hf.LlamaForCausalLM(config).eval().requires_grad_(False)
    model.save_pretrained(directory)
    write_directory(directory, tokenizer, tokenizer_config=tokenizer_config)
    return model


def generate_reply(directory):
    """Return the ids and the text of Transformers' greedy reply to the first of MESSAGES."""
    tokenizer = hf.AutoTokenizer.from_pretrained(directory)
    inputs = tokenizer.apply_chat_template(
        MESSAGES[:1], add_generation_prompt=True, return_tensors="pt"
    )
    model = hf.AutoModelForCausalLM.from_pretrained(directory)
    output = model.generate(**inputs, max_new_tokens=16, do_sample=False)
    ids = output[0, inputs["input_ids"].shape[1] :].tolist()
    return ids, tokenizer.decode(ids, skip_special_tokens=True)


@pytest.fixture(scope="module")
def chat_directory(tmp_path_factory):
    """Return a directory with a chat model's "source", and the "run" imported from it."""
    directory = tmp_path_factory.mktemp("chat")
    source = directory / "source"
    save_llama(source, build_chat_tokenizer(), CHAT_CONFIG)
    config = {"eos_token_id": [IM_END, TOOL], "repetition_penalty": 3.0}
    write_directory(source, generation_config=config)
    # The model is random, so one of the tokens that it does generate becomes a stop token.
    config["eos_token_id"].append(generate_reply(source)[0][11])
    write_directory(source, generation_config=config)
    pretrax.import_model(source, directory / "run")
    return directory


def assert_same_declarations(source, export):
    expected, actual = map(hf.AutoTokenizer.from_pretrained, (source, export))
    assert actual.special_tokens_map == expected.special_tokens_map
    assert actual.chat_template == CHAT_TEMPLATE
    assert "<|tool|>" in actual.all_special_tokens
    assert actual(TEXTS[2])["input_ids"] == expected(TEXTS[2])["input_ids"]
    assert hf.GenerationConfig.from_pretrained(export).eos_token_id == (
        hf.GenerationConfig.from_pretrained(source).eos_token_id
    )


def test_chat_model_generates_and_stops_as_in_transformers(chat_directory):
    ids, expected = generate_reply(chat_directory / "source")
    assert len(ids) < 16
    model = pretrax.load(chat_directory / "run")
    question = MESSAGES[0]["content"]
    assert model.generate(question, tokens=16, temperature=0, chat=True) == expected
    prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    assert model.generate(prompt, tokens=16, temperature=0) == prompt + expected


def test_export_of_a_chat_model_keeps_its_declarations(chat_directory, tmp_path):
    pretrax.export(chat_directory / "run", tmp_path / "export")
    assert_same_declarations(chat_directory / "source", tmp_path / "export")
    assert generate_reply(tmp_path / "export") == generate_reply(chat_directory / "source")
    config = json.loads((tmp_path / "export" / "config.json").read_text())
    assert [config[f"{role}_token_id"] for role in ("bos", "eos", "pad")] == [1, IM_END, IM_END]


def test_finetuning_reads_chats_through_the_template_and_adds_declared_tokens(
    chat_directory, tmp_path
):
    (tmp_path / "task").mkdir()
    write_rows(tmp_path / "task" / "train.jsonl", [{"messages": MESSAGES}])
    write_rows(tmp_path / "task" / "dev.jsonl", [{"messages": MESSAGES[2:]}])
    overrides = {"data.special_tokens": "[E1]", "mesh.data": 1}
    run = tmp_path / "run"
    pretrax.finetune(chat_directory / "run", tmp_path / "task", run, overrides, epochs=1)
    pretrax.export(run, tmp_path / "export")
    assert_same_declarations(chat_directory / "source", tmp_path / "export")

    model = pretrax.load(run)
    exported = hf.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert exported("[E1]")["input_ids"] == [model.objective.vocabulary.size - 1]
    history = tuple((message["role"], message["content"]) for message in MESSAGES[:-1])
    item = Item("row 1", (), MESSAGES[-1]["content"], history)
    [example] = model.objective.encode_items([item], model.frame)[0].examples
    # The template's last token is the newline after <|im_end|>.
    assert example.tokens.tolist() == exported.apply_chat_template(MESSAGES)["input_ids"][:-1]
    learned = exported.decode(example.tokens[example.marks].tolist())
    assert learned == "The cat<|im_end|>My aunt<|im_end|>"
    prompt = exported.apply_chat_template(MESSAGES[:-1], add_generation_prompt=True)
    assert model.objective.encode_prompt(item, model.frame) == prompt["input_ids"]


def test_choices_are_scored_on_the_ids_of_the_joined_text(tmp_path):
    config = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": "</s>"}
    reference = save_llama(tmp_path / "source", build_llama_tokenizer(), config)
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "source")

    def score_choice(question, choice):
        ids = torch.tensor([tokenizer(f"{question} {choice}")["input_ids"]])
        scores = reference(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        return scores[len(tokenizer(question)["input_ids"]) - 1 :].sum().item()

    choices = ("cat", "the", "found", "sailor", "aunt")
    items = []
    for question in ("The cat found", "A sailor", "My aunt painted", "The", "A lamp", "My"):
        scores = [score_choice(question, choice) for choice in choices]
        items.append(Item(question, (question, *choices), int(np.argmax(scores))))
    pretrax.import_model(tmp_path / "source", tmp_path / "run")
    model = pretrax.load(tmp_path / "run")
    scorer = Scorer(model.reader, model.frame)
    assert prompted_choice(scorer, items, [], 0, "{question}")[0].value == 1
    sequences, start = Frame(model.tokenizer).encode_continuations("A sailor", [" found"])
    expected = score_choice("A sailor", "found")
    assert scorer.totals(sequences, [start])[0] == pytest.approx(expected, abs=1e-4)

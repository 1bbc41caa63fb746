"""Small random encoders with their real kinds of tokenizer, and transformers as the oracle."""

import json

import sentencepiece
import torch
import transformers

from tests.helpers import ENGLISH, FRENCH, randomise_vectors

SIZES = {"vocab_size": 512, "max_position_embeddings": 200}
BERT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
M2M100 = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 1, "init_std": 0.2}
M2M100 |= {f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")}
M2M100 |= {f"{side}_attention_heads": 4 for side in ("encoder", "decoder")}
LETTERS = sorted(set("".join(ENGLISH + FRENCH)) - {" "})
FAIRSEQ = ["<s>", "<pad>", "</s>", "<unk>"]


def _numbered(pieces):
    return {piece: number for number, piece in enumerate(pieces)}


def _tokenizer(kind, folder):
    if kind == "bert":
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *LETTERS, *(f"##{x}" for x in LETTERS)]
        return transformers.BertTokenizer(_numbered(pieces), do_lower_case=False)
    if kind == "xlm-roberta":
        return transformers.XLMRobertaTokenizer([(x, -1.0) for x in [*FAIRSEQ, "▁", *LETTERS]])
    if kind == "nllb":
        return transformers.NllbTokenizer(_numbered([*FAIRSEQ, "▁", *LETTERS]), [])
    with (folder / "sentencepiece.bpe.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(ENGLISH + FRENCH),
            model_writer=file,
            vocab_size=300,
            minloglevel=2,
        )
    learnt = sentencepiece.SentencePieceProcessor(file.name)
    pieces = FAIRSEQ + [learnt.id_to_piece(number) for number in range(3, 300)]
    (folder / "vocab.json").write_text(json.dumps(_numbered(pieces)))
    return transformers.M2M100Tokenizer(str(folder / "vocab.json"), file.name)


def make_encoder(folder, kind="bert", seed=0, **options):
    """Saved with its head or its decoder, as published checkpoints are."""
    torch.manual_seed(seed)
    if kind in ("m2m_100", "nllb"):
        config = transformers.M2M100Config(**SIZES | M2M100 | options)
        model = transformers.M2M100ForConditionalGeneration(config)
    else:
        sizes = SIZES | BERT | {"initializer_range": 0.2} | options
        config = transformers.AutoConfig.for_model(kind, **sizes)
        model = transformers.AutoModelForMaskedLM.from_config(config)
    randomise_vectors(model).save_pretrained(folder)
    _tokenizer(kind, folder).save_pretrained(folder)
    return folder


class EncoderOracle:
    def __init__(self, name):
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
        self.translates = model.config.model_type == "m2m_100"
        self.model = model.encoder if self.translates else model
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    @torch.no_grad()
    def states(self, text, tag=None, final_norm=False):
        """Each layer's states, and which tokens are the text's own."""
        raw = []
        if self.translates:
            self.tokenizer.src_lang = tag
            hook = self.model.layer_norm.register_forward_pre_hook(lambda _, x: raw.extend(x))
        batch = self.tokenizer(text, return_tensors="pt", return_special_tokens_mask=True)
        states = list(self.model(batch.input_ids, output_hidden_states=True).hidden_states)
        if self.translates:
            hook.remove()
            states[-1] = states[-1] if final_norm else raw[0]
        return torch.cat(states).double().numpy(), batch.special_tokens_mask[0].numpy() == 0

    def mean(self, text, tag=None, final_norm=False):
        states, is_text = self.states(text, tag, final_norm)
        return states[:, is_text].mean(1)

"""What a `model_type` implies about its rotary embedding, as of transformers 5.27.

A config.json leaves out whatever equals its class's default. The test that sweeps these tables over
transformers names each model type that a new release adds or changes.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")
FULL, SLIDING = "full_attention", "sliding_attention"
BASE, FRACTION, TRAINED = "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"

_BASES = {
    1_000: "nomic_bert",
    10_000: """
        afmoe arcee aria_text axk1 axk2 bamba blt_patcher chameleon codegen cohere2 cohere2_moe
        cohere_asr_v2_decoder cohere_asr_v2_encoder dbrx deepseek_ocr2_encoder deepseek_ocr2_text
        deepseek_v2 deepseek_v3 deepseek_v32 dia_decoder dia_encoder diffllama doge dots1
        dots3_note_audio_encoder esm esmc eurobert exaone4 exaone_moe falcon falcon_h1 flint gemma
        gemma2 glm glm4 glm4_moe glm4_moe_lite glm4v_moe_text glm4v_text glm_image_text glm_moe_dsa
        glm_ocr_text glmasr_encoder gpt_neox gpt_neox_japanese gptj gradium_phonon_tts granite
        granite4_vision_text granite_docling_text granite_swa granitemoe granitemoe_swa
        granitemoehybrid granitemoeshared higgs_audio_v2 hrm_text hunyuan_v1_dense hunyuan_v1_moe
        hunyuan_vl hunyuan_vl_text hy_v4 hy_v4_vl_text hyperclovax idefics internlm3 iquestcoder
        jais2 jetmoe kolibri1 kolibri1_1 kyutai_speech_to_text lara_mini lasr_encoder llama mimi
        mimi_decoder mimi_encoder minicpm3 ministral ministral3 mistral mistral4 mistral_large4_text
        molmo2_text moonshine moonshine_streaming moshi muse_glimmer_text muse_spark_text nanochat
        nemotron nemotron3_5_transcribe_asr_audio nemotron3_5_transcribe_word_timestamp
        nemotron3_diarization_audio neucodec olmo olmo2 olmo_hybrid olmoe persimmon phi phi3
        phi4_multimodal pocket_tts pocket_tts_audio_tokenizer pocket_tts_audio_tokenizer_decoder
        pocket_tts_audio_tokenizer_encoder qwen2 qwen2_5_omni_dit qwen2_moe qwen3 qwen3_5_moe_text
        qwen3_5_text qwen3_moe qwen3_next qwen3_omni_moe_talker_code_predictor
        qwen3_omni_moe_talker_text qwen4_exp_text qwen4_moe_text qwen4_text recurrent_gemma roformer
        sarvam_mla seed_oss stablelm starcoder2 t5_gemma_module timesfm2_5 unlimited_ocr_text
        vaultgemma voxtral_realtime_encoder voxtral_realtime_text wav2vec2-bert wav2vec2-conformer
        xcodec2 youtu zamba2
    """,
    20_000: "jina_embeddings_v3 pe_audio_encoder pe_audio_video_encoder pe_video_encoder",
    100_000: "helium",
    150_000: "gpt_oss openai_privacy_filter",
    160_000: "gte",
    500_000: """
        EvollaModel bitnet blt blt_global_transformer blt_local_decoder blt_local_encoder cohere csm
        csm_depth_decoder_model ernie4_5 ernie4_5_moe evolla exaone flex_olmo llama4_text
        mllama_text_model muse_glimmer_assistant paddleocr_vl paddleocr_vl_text param2moe
        qwen3_vl_moe_text qwen3_vl_text
    """,
    1_000_000: """
        cwm emu3_text_model lfm2 lfm2_moe minimax mixtral phimoe qwen2_5_omni_talker
        qwen2_5_omni_text qwen2_5_vl qwen2_5_vl_text qwen2_vl qwen2_vl_text qwen3_omni_moe_text
        solar_open
    """,
    2_000_000: "smollm3",
    5_000_000: "minicpm5_moe minimax_m2 minimax_m3_vl_text molmo3_text",
    6_000_000: "bailing_hybrid",
    8_000_000: "sarvam_moe",
    10_000_000: "longcat_flash",
    11_158_840: "hy_v3",
    12_000_000: "apertus apertus1p5_text",
    100_000_000: "cosmos3_edge_text",
}
# Elsewhere it is hidden_size / num_attention_heads.
_HEAD_SIZES = {
    32: "axk2 minicpm3",
    64: """
        axk1 bailing_hybrid deepseek_v2 deepseek_v3 deepseek_v32 glm4_moe_lite glm_moe_dsa gpt_oss
        hy_v4 hy_v4_vl_text liquid_codec_decoder liquid_codec_encoder longcat_flash
        mistral_large4_text muse_spark_text neomme neucodec openai_privacy_filter param2moe
        qwen2_5_omni_dit sarvam_mla sarvam_moe voxtral_realtime_encoder xcodec2 youtu
    """,
    80: "timesfm2_5",
    128: """
        afmoe beam cohere2_moe cohere_asr_v2_decoder cosmos3_edge_text cwm dia_decoder dia_encoder
        ernie4_5 flint glm glm4 helium higgs_audio_v2 hrm_text hy_v3 internlm3 iquestcoder jetmoe
        kolibri1 kolibri1_1 laguna lara_mini lfm3 llama4_text mellum minicpm5_moe minimax_m2
        minimax_m3_vl_text ministral3 molmo2_text molmo3_text muse_glimmer_assistant
        muse_glimmer_text paddleocr_vl paddleocr_vl_text pe_audio_encoder pe_audio_video_encoder
        pe_video_encoder qwen2_5_omni_talker qwen3 qwen3_omni_moe_talker_code_predictor
        qwen3_vl_text seed_oss solar_open step3p5 zaya
    """,
    192: "mimo_v2_flash",
    256: """
        diffusion_gemma_text dory dots3_note_text embedding_gemma2_text gemma gemma2 gemma3_text
        gemma3n_text gemma4_text gemma4_unified_text qwen3_5_moe_text qwen3_5_text qwen3_next
        qwen4_exp_text qwen4_moe_text qwen4_text t5_gemma_module t5gemma2_decoder t5gemma2_text
        vaultgemma
    """,
    512: "deepseek_v4",
}
_FRACTIONS = {
    0.25: "gpt_neox qwen3_5_moe_text qwen3_5_text qwen3_next stablelm",
    0.5: """
        bamba dots3_note_audio_encoder glm glm4 glm4_moe glm4v_moe_text glmasr_encoder nemotron
        persimmon phi recurrent_gemma
    """,
    0.9: "moonshine",
    1.0: """
        cohere_asr_v2_decoder deepseek_v4 diffusion_gemma_text dots3_note_text glm4_moe_lite
        glm4v_text glm_image_text glm_ocr_text gpt_neox_japanese laguna mellum minimax_m3_vl_text
        moonshine_streaming nemotron3_5_transcribe_asr_audio nemotron3_5_transcribe_word_timestamp
        nemotron3_diarization_audio param2moe phi3 phi4_multimodal qwen4_exp_text qwen4_moe_text
        qwen4_text sarvam_moe solar_open step3p5 zaya
    """,
    None: "mimo_v2_flash minimax_m2 mistral4 neomme",
}


def _inverted(table: Mapping[Any, str]) -> dict[str, Any]:
    return {name: value for value, names in table.items() for name in names.split()}


def _spread(table: Mapping[str, T]) -> dict[str, T]:
    return {name: value for names, value in table.items() for name in names.split()}


def _llama3(base: float, factor: int, trained: int, low: float = 1) -> dict[str, Any]:
    turns = {"low_freq_factor": low, "high_freq_factor": 4 * low}
    return {"rope_type": "llama3", BASE: base, "factor": factor, TRAINED: trained, **turns}


def _yarn(factor: int, trained: int, **more: Any) -> dict[str, Any]:
    return {"rope_type": "yarn", "factor": factor, TRAINED: trained, **more}


# Indexed by key, then by model type. Only the types listed under FRACTION rotate part of a head.
DEFAULTS: Mapping[str, Mapping[str, Any]] = {
    BASE: _inverted(_BASES),
    FRACTION: _inverted(_FRACTIONS),
    TRAINED: {"phi3": 4096, "phi4_multimodal": 4096},
    "head_dim": _inverted(_HEAD_SIZES),
    "global_head_dim": _spread(
        {"diffusion_gemma_text embedding_gemma2_text gemma4_text gemma4_unified_text": 512}
    ),
    "rotary_dim": {"codegen": 64, "gptj": 64},
    "rope_parameters": _spread(
        {
            "apertus apertus1p5_text": _llama3(12e6, 8, 8192),
            "cosmos3_edge_text": {BASE: 1e8},
            "cwm": _llama3(1e6, 16, 8192),
            "gpt_oss openai_privacy_filter": _yarn(32, 4096, truncate=False),
            "higgs_audio_v2": _llama3(5e5, 32, 1024, low=0.125),
            "ministral3": _yarn(16, 16384, rope_theta=1e6, attention_factor=1),
            "mistral_large4_text": _yarn(2048, 512, rope_theta=1e4, attention_factor=1),
            "moonshine_streaming": {BASE: 1e4, FRACTION: 0.8},
            "muse_spark_text": {BASE: 5e5},
            "nemotron3_5_transcribe_asr_audio": {BASE: 1e4, FRACTION: 0.5},
            "nemotron3_5_transcribe_word_timestamp": {BASE: 1e4, FRACTION: 0.5},
        }
    ),
}

# The keys that a model type reads in place of the usual one. The first that is present is used.
KEYS: Mapping[str, Mapping[str, tuple[str, ...]]] = _spread(
    {
        "axk1 deepseek_v3 glm4_moe_lite youtu": {"head_dim": ("head_dim", "qk_rope_head_dim")},
        "axk2 deepseek_v32 glm_moe_dsa hy_v4 hy_v4_vl_text mistral_large4_text sarvam_mla": {
            "head_dim": ("qk_rope_head_dim",)
        },
        "bailing_hybrid deepseek_v2 minicpm3": {"head_dim": ("qk_rope_head_dim",)},
        "bamba": {FRACTION: ()},
        "codegen gptj": {BASE: (), "rotary_dim": ("rotary_dim",)},
        "dbrx": {
            "hidden_size": ("hidden_size", "d_model"),
            "num_attention_heads": ("num_attention_heads", "n_heads"),
            "max_position_embeddings": ("max_position_embeddings", "max_seq_len"),
        },
        "deepseek_ocr2_text unlimited_ocr_text": {"head_dim": ()},
        "gpt_neox gpt_neox_japanese": {BASE: ("rotary_emb_base",), FRACTION: ("rotary_pct",)},
        "hunyuan_vl hunyuan_vl_text zamba2": {"head_dim": ("head_dim", "attention_head_dim")},
        "jetmoe": {"head_dim": ("head_dim", "kv_channels")},
        "minimax_m2": {"rotary_dim": ("rotary_dim",)},
        "moonshine": {
            "num_attention_heads": ("num_attention_heads", "decoder_num_attention_heads")
        },
        "paddleocr_vl": {TRAINED: ()},
        "qwen2_5_vl qwen2_vl": {"head_dim": (), TRAINED: ()},
        "roformer": {BASE: (), "head_dim": ()},
        "wav2vec2-bert wav2vec2-conformer": {BASE: ("rotary_embedding_base",), "head_dim": ()},
    }
)
# What a multimodal model implies for its text_config, ahead of the text model's own defaults.
TEXT_DEFAULTS: Mapping[str, Mapping[str, Any]] = {
    "voxtral": {BASE: 1e8, "head_dim": 128},
    "voxtral_realtime": {BASE: 1e6, "head_dim": 128},
}
# For a config whose model type is absent, or not in these tables.
ANY_KEYS: Mapping[str, tuple[str, ...]] = {
    BASE: (BASE, "rotary_emb_base", "rotary_embedding_base"),
    FRACTION: (FRACTION, "rotary_pct"),
    "rotary_dim": ("rotary_dim", "qk_rope_head_dim"),
    "head_dim": ("head_dim", "attention_head_dim", "kv_channels"),
}

# Older names of the kinds of scaling.
KINDS: Mapping[str, Mapping[str, str]] = _spread(
    {
        "hunyuan_vl hunyuan_vl_text": {"xdrope": "dynamic"},
        "phi3 phi4_multimodal": {"su": "longrope", "yarn": "longrope"},
        "qwen2_5_vl qwen2_5_vl_text qwen2_vl qwen2_vl_text": {"mrope": "default"},
        "sarvam_mla": {"deepseek_yarn": "yarn"},
    }
)

# Where layers differ, the older keys. For each type of layer: the key of its base, the default
# base, and whether `rope_scaling` applies.
OLDER_LAYERS: Mapping[str, Mapping[str, tuple[str | None, float, bool]]] = _spread(
    {
        "gemma3_text gemma3n_text t5gemma2_decoder t5gemma2_text": {
            FULL: (BASE, 1e6, True),
            SLIDING: ("rope_local_base_freq", 1e4, False),
        },
        "modernbert modernbert-decoder": {
            FULL: ("global_rope_theta", 16e4, True),
            SLIDING: ("local_rope_theta", 1e4, True),
        },
        "olmo3": {FULL: (BASE, 5e5, True), SLIDING: (None, 5e5, False)},
    }
)
# These are supported only through per-layer-type `rope_parameters`.
_LAYERED = """
    beam cohere_compass_text deepseek_v4 diffusion_gemma_text dory dots3_note_text
    embedding_gemma2_text ergo gemma4_text gemma4_unified_text laguna lfm3 liquid_codec_decoder
    liquid_codec_encoder mellum mimo_v2_flash neomme step3p5 ultrabert zaya
"""
LAYERED = frozenset(_LAYERED.split())
# transformers derives these keys differently for each model, so the config must state them.
REQUIRED: Mapping[str, tuple[str, ...]] = _spread(
    {
        "deepseek_v4 mimo_v2_flash neomme": (FRACTION,),
        "dots3_note_text": (FRACTION, "per_layer_config"),
        "mistral4": (FRACTION, "head_dim"),
    }
)
KNOWN = frozenset({*DEFAULTS[BASE], *OLDER_LAYERS, *LAYERED})

# These have a rotary embedding only where the key has this value.
SWITCHES: Mapping[str, tuple[str, Any]] = _spread(
    {
        "esm": ("position_embedding_type", "rotary"),
        "falcon": ("alibi", False),
        "granitemoehybrid": ("position_embedding_type", "rope"),
        "wav2vec2-bert wav2vec2-conformer": ("position_embeddings_type", "rotary"),
        "zamba2": ("use_mem_rope", True),
    }
)
# These would ignore the keys, so a config that sets one does not mean what transformers computes.
IGNORED: Mapping[str, tuple[str, ...]] = _spread(
    {
        "codegen esm gptj roformer wav2vec2-bert wav2vec2-conformer": (
            "rope_parameters",
            "rope_scaling",
        ),
        "cohere2_moe": ("rope_scaling",),
    }
)
# These configs can hold rotary keys, but the models rotate along several axes, in a nonstandard
# way, or not at all. The same goes for any other type with "vision" in its name.
_REFUSED = """
    clvp_encoder dinov3_vit edgetam_video efficientloftr eomt_dinov3 ernie4_5_vl_moe
    ernie4_5_vl_moe_text fuyu glm5_next_text jamba kimi_linear mlcd molmo3 musicflamingo nemotron_h
    pixtral sam2_video sam3_tracker_video sam3_vit_model sapiens2 seamless_m4t zamba
"""
REFUSED = frozenset(_REFUSED.split())

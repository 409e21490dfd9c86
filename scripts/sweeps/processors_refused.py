"""The image processors that are refused, by their reason."""

_REASONS = {
    "They make tiles, patches or frames, not one picture": """
        Cohere2Vision CohereCompass Cosmos3Edge Ernie4_5_VLMoe Fuyu Gemma4 Gemma4Unified Glm46V
        Glm4v Glm5Next GlmImage Glmga GraniteDocling HYV4VL HunYuanVL Idefics2 Idefics3 Idefics
        Inkling2 Inkling Kimi_K25 Kosmos2_5 Lfm2Vl Llama4 LlavaNext LlavaOnevision MiniMaxM3VL
        Mllama Molmo2 MuseGlimmer NemotronH_Omni_Reasoning_V3 NeoMME Ovis2_5 PaddleOCRVL
        PerceptionLM Phi4Multimodal Pix2Struct Qwen2VL Siglip2 SmolVLM Tvp UltraVBert VideoLlama3
        VideoLlava VideoMAE Vivit
    """,
    "They need more than one picture alone: a second, boxes, a trimap, clusters or OCR": """
        EfficientLoFTR ImageGPT LayoutLMv2 LayoutLMv3 LightGlue SuperGlue VitMatte VitPose
    """,
    "Their own way to resize, pad or recolour, which the record does not hold": """
        Apertus1p5 Aria BridgeTower DeepseekVLHybrid Donut Emu3 MiniCPMOcr MiniCPMV4_6 Nougat
        Owlv2 PPDocLayoutV4 PPFormulaNet PPOCRV5ServerDet PPOCRV5ServerRec PPOCRV6SmallRec
        Perceiver Pixtral UVDoc Vilt ZoeDepth
    """,
    "Its padding is followed by the picture task, and not by the record": "Swin2SR",
}
REFUSED = frozenset(" ".join(_REASONS.values()).split())

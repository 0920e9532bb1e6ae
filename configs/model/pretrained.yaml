# Any other key goes to `from_pretrained`, such as +model.revision=main
_target_: fusezoo.recipes.language.pretrained.load
name: HuggingFaceTB/SmolLM2-135M-Instruct # a hub name or a folder
context: null # 256, or the model's limit if that is lower

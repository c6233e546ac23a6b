{
  description = "Prebuilt GPU kernels for LLM decoding";

  inputs.kernel-builder.url = "github:huggingface/kernels";

  outputs =
    { self, kernel-builder }:
    let
      # The builder only copies torch-ext/, so the binaries must be there first. Git ignores them, hence `path:`.
      binaries = ./torch-ext/skinny_kernels/binaries;
      hasManifest = target: builtins.pathExists (binaries + "/${target}/manifest.json");
      compiled =
        builtins.pathExists binaries && builtins.any hasManifest (builtins.attrNames (builtins.readDir binaries));
    in
    if compiled then
      kernel-builder.lib.genKernelFlakeOutputs {
        inherit self;
        path = ./.;
      }
    else
      throw "There are no binaries. Run `make compile`, then `nix build path:.`";
}

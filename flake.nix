{
  description = "Prebuilt GPU kernels for LLM decoding";

  inputs = {
    kernel-builder.url = "github:huggingface/kernels";
    nixpkgs.follows = "kernel-builder/nixpkgs";
  };

  outputs =
    {
      self,
      kernel-builder,
      nixpkgs,
    }:
    let
      forEachSystem = nixpkgs.lib.genAttrs [
        "aarch64-linux"
        "x86_64-linux"
      ];

      # The Makefile installs the pinned Triton from its wheel, whose programs need the usual Linux paths.
      environment =
        system: runScript:
        nixpkgs.legacyPackages.${system}.buildFHSEnv {
          name = "skinny-kernels";
          targetPkgs = pkgs: [
            pkgs.gcc
            pkgs.git
            pkgs.gnumake
            pkgs.python3
            pkgs.zlib
          ];
          # Outside the checkout, all of which `path:` copies to the store.
          profile = ''
            export VENV="''${VENV:-''${XDG_CACHE_HOME:-$HOME/.cache}/skinny-kernels/venv}"
          '';
          inherit runScript;
        };

      # The builder only copies torch-ext/, so the binaries must be there first. Git ignores them, hence `path:`.
      binaries = ./torch-ext/skinny_kernels/binaries;
      hasManifest = target: builtins.pathExists (binaries + "/${target}/manifest.json");
      compiled =
        builtins.pathExists binaries && builtins.any hasManifest (builtins.attrNames (builtins.readDir binaries));

      builder =
        if compiled then
          kernel-builder.lib.genKernelFlakeOutputs {
            # The builder names a build after its revision, and refuses a flake that has none, as under `path:`.
            self = self // {
              shortRev = builtins.substring 0 12 (builtins.hashString "sha256" self.narHash);
            };
            path = ./.;
          }
        else
          throw "There are no binaries. Run `nix run .#compile`, then `nix build path:.`";
    in
    {
      apps = forEachSystem (system: {
        compile = {
          type = "app";
          program = "${environment system "make compile-all"}/bin/skinny-kernels";
        };
      });

      # Named one by one, so that looking for `compile` does not evaluate the builder.
      packages = forEachSystem (system: {
        inherit (builder.packages.${system}) default build-and-copy;
      });

      devShells = forEachSystem (system: {
        default = (environment system "bash").env;
      });
    };
}

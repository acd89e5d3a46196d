#!/usr/bin/env bash
# Checks each file in deploy/ with its own validator. It starts no service, container or build.
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")/.."
source scripts/environment.sh
source scripts/deploy-tools.sh

use_deploy_tools
scratch=$(mktemp --directory)
trap 'rm -rf "$scratch"' EXIT

check_systemd() {
  local unit complaints
  if ! command -v systemd-analyze >/dev/null; then
    say "Skipped: systemd-analyze is not installed"
    return
  fi
  for unit in deploy/systemd/*.service; do
    # It wants the program to exist.
    sed 's|/opt/muster/bin/[a-z-]*|/bin/true|' "$unit" >"$scratch/${unit##*/}"
  done
  # An unknown key is only a warning to it.
  complaints=$(systemd-analyze verify "$scratch"/*.service 2>&1) || die "$complaints"
  [[ $complaints != *muster-* ]] || die "$complaints"
  systemd-sysusers --dry-run --root "$scratch" - <deploy/systemd/muster.conf 2>/dev/null
}

check_docker() {
  hadolint deploy/docker/Dockerfile
  docker-compose --file deploy/docker/compose.yaml config --quiet
}

check_kubernetes() { kubernetes-validate --strict deploy/kubernetes/*.yaml; }

check_scripts() {
  shellcheck --external-sources deploy/slurm/workers.sbatch deploy/conda/build.sh scripts/check-{deploy,install}.sh \
    scripts/deploy-tools.sh
}

check_recipe() {
  local package version
  rattler-build build --recipe deploy/conda --channel conda-forge --render-only --output-dir "$scratch" --quiet >/dev/null
  # The compiler and the sysroot are chosen in variants.yaml, and only the wheel needs patchelf.
  while read -r package; do
    grep -qxF "    - $package" deploy/conda/recipe.yaml ||
      die "deploy/conda/recipe.yaml lacks environment.yml's $package"
  done < <(packages_in environment.yml | grep -v '^cxx-compiler\|^gxx=\|^sysroot\|^patchelf' | sed -E 's/\.\*(=|$)/\1/; s/=([^=]*)/ \1.*/; s/=/ /')
  while read -r package; do
    grep -qxF "    - ${package/>/ >}" deploy/conda/recipe.yaml || die "deploy/conda/recipe.yaml lacks pyproject.toml's $package"
  done < <(helper_requirements | grep -v ^pyarrow)
  version=$(sed -n 's/^project(Muster VERSION \([0-9.]*\).*/\1/p' CMakeLists.txt)
  if grep -rnE '(muster:|^  version: )[0-9]+\.' deploy/{conda,docker,kubernetes} | grep -vF "$version"; then
    die "these lines do not name version $version"
  fi
}

for part in systemd docker kubernetes scripts recipe; do
  say "Checking $part"
  "check_$part"
done

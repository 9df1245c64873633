#!/bin/bash
# Downloads the tarballs of a Debian source package into the current folder.
#
#   debian-source.sh RELEASE PACKAGE
#
# It uses the machine's own Debian mirror, with lists of its own so that no root is needed.
set -euo pipefail

release=$1 package=$2
# shellcheck disable=SC2016
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
[ -n "$mirror" ] || {
    echo "apt knows no Debian mirror to take the source of $package from" >&2
    exit 1
}
mkdir -p apt/lists/partial apt/parts
echo "deb-src [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $release main" \
    >apt/sources.list
options=(-oDir::Etc::SourceList="$PWD/apt/sources.list" -oDir::Etc::SourceParts="$PWD/apt/parts"
    -oDir::State::Lists="$PWD/apt/lists" -oDir::Cache="$PWD/apt" -oAcquire::Retries=3)
apt-get "${options[@]}" update
apt-get "${options[@]}" source --tar-only "$package"

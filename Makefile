# Names the tasks. docs/testing.md says what each one covers.

CARGO ?= cargo
DIST ?= dist
# The name of the cluster that `make cluster` starts, and more flags for `osctl cluster create`.
CLUSTER ?= local
CLUSTER_FLAGS ?=
# Runs only the system tests, benchmarks and soaks whose names contain this.
ONLY ?=
SEEDS ?= 0..50
MINUTES ?= 45

PACKAGES := ca-certificates cryptsetup-bin debian-archive-keyring dnsmasq-base dosfstools e2fsprogs ethtool gcc gdisk gpg \
	gpg-agent gpgv iproute2 libc6-dev libprotobuf-dev mount nftables openssl ovmf protobuf-compiler \
	qemu-system-x86

# The same flags everywhere, so that each dependency is compiled once.
FLAGS := --locked --release --workspace
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
BIN := $(TARGET)/x86_64-unknown-linux-gnu/release
TOOLS := $(TARGET)/tools
OUT := $(abspath $(DIST))
SYSTEM := --dist '$(OUT)' --tools '$(TOOLS)'
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
export PATH := $(PATH):/usr/sbin:/sbin

.NOTPARALLEL:
.PHONY: dist cluster test lint test-unit test-system test-vm bench soak clean packages build tools s3-server

dist: build
	'$(BIN)/image-build' build --binaries '$(BIN)' --out '$(OUT)' $(if $(FLAVOUR),--flavour '$(FLAVOUR)') \
		$(if $(VERSION),--version '$(VERSION)')
	install -m 755 '$(BIN)/osctl' '$(OUT)/osctl'

# A cluster of that name is kept, with its data, and powered on if it is off.
cluster: dist
	'$(BIN)/image-build' test-tools --out '$(TOOLS)'
	install -m 755 '$(TOOLS)/kubectl' '$(OUT)/kubectl'
	'$(OUT)/osctl' cluster create --name '$(CLUSTER)' --reuse $(CLUSTER_FLAGS)

test: lint test-unit test-system

lint: packages
	$(CARGO) fmt --all --check
	$(CARGO) clippy $(FLAGS) --all-targets -- -D warnings

# docker-registry comes from the tools, since its Debian package would start a service.
# Optimising machined a second time, for its tests, would take minutes.
test-unit: tools
	PATH='$(TOOLS)':"$$PATH" $(CARGO) test $(FLAGS) --config profile.release.package.machined.opt-level=0

test-system: dist tools
	$(SUDO) '$(BIN)/qemu-tests' $(SYSTEM) sandbox '$(ONLY)'
	'$(BIN)/qemu-tests' $(SYSTEM) install '$(ONLY)'

test-vm: dist s3-server
	$(SUDO) '$(BIN)/qemu-tests' $(SYSTEM) cluster '$(ONLY)'
	'$(BIN)/qemu-tests' $(SYSTEM) vm '$(ONLY)'
	$(SUDO) '$(BIN)/qemu-tests' $(SYSTEM) network '$(ONLY)'

bench: dist s3-server
	$(SUDO) '$(BIN)/qemu-tests' $(SYSTEM) bench-sandbox '$(ONLY)'
	'$(BIN)/qemu-tests' $(SYSTEM) bench '$(ONLY)'

soak: dist tools
	'$(BIN)/qemu-tests' $(SYSTEM) soak --seeds '$(SEEDS)' --minutes '$(MINUTES)' '$(ONLY)'
	$(SUDO) '$(BIN)/qemu-tests' $(SYSTEM) soak-sandbox --seeds '$(SEEDS)' --minutes '$(MINUTES)' '$(ONLY)'

clean:
	$(CARGO) clean
	rm -rf dist

build: packages
	$(CARGO) build $(FLAGS)

tools: build
	'$(BIN)/image-build' test-tools --out '$(TOOLS)' --kubernetes 1.33.4

s3-server: tools
	'$(BIN)/image-build' test-tools --out '$(TOOLS)' --s3

INSTALLED = $(shell dpkg-query --show --showformat '$${db:Status-Status}:$${Package} ' $(PACKAGES) 2>/dev/null)
MISSING = $(filter-out $(INSTALLED:installed:%=%),$(PACKAGES))
# image-build takes its Debian mirror from apt's lists, which a fresh machine may not have.
NO_LISTS = $(if $(shell apt-get indextargets 2>/dev/null | head -n 1),,yes)
APT_INSTALL = $(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends $(MISSING)

packages:
ifeq ($(shell command -v apt-get),)
	@echo "This is not Debian or Ubuntu. Make sure that you have their: $(PACKAGES)"
else
	$(if $(MISSING)$(NO_LISTS),$(SUDO) apt-get update,@true)
	$(if $(MISSING),$(APT_INSTALL),@true)
endif

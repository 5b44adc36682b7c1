# The short way in. CMake does the building.
BUILD ?= build
CUDA ?= ON
# A list, `native`, or `release` for everything from sm_80 to sm_120.
CUDA_ARCHS ?= 80 90
HIP ?= OFF
HIP_ARCHS ?= gfx906 gfx908 gfx90a
CMAKE_OPTIONS ?=
JOBS ?= $(shell nproc)
# Further MPI installations for `make bench`, as prefixes, and options for bench/compare.py.
MPI ?=
BENCH_OPTIONS ?=
# Options for bench/report.py.
REPORT_OPTIONS ?=
PREFIX ?= /usr/local

MAKEFLAGS += --no-print-directory
.PHONY: all run suites test test-gpu bench report lint abi-baseline install deb clean

all:
	@scripts/need $(firstword $(CC)):gcc /usr/include/stdio.h:libc6-dev cmake:cmake
	@cmake -S . -B $(BUILD) --log-level=NOTICE -DCMAKE_RULE_MESSAGES=OFF -DCLIQ_CUDA=$(CUDA) \
		-DCLIQ_CUDA_ARCHS="$(CUDA_ARCHS)" -DCLIQ_HIP=$(HIP) -DCLIQ_HIP_ARCHS="$(HIP_ARCHS)" \
		$(CMAKE_OPTIONS) >/dev/null
	@echo "Building in $(BUILD)"
	@cmake --build $(BUILD) -j $(JOBS) >/dev/null

run: all
	@$(BUILD)/bin/cliq bench

suites: all
	@cmake --build $(BUILD) -j $(JOBS) --target suites >/dev/null

# The packages come first, since the build looks for some of them.
test:
	@scripts/need --optional $$(grep -v '^#' tests/packages.txt)
	@$(MAKE) suites
	@scripts/need-torchrun $(BUILD)
	@scripts/test $(BUILD)

test-gpu: suites
	@scripts/test $(BUILD) -L gpu

bench: all
	@scripts/need python3:python3
	@python3 bench/compare.py --build $(BUILD) $(addprefix --mpi ,$(MPI)) $(BENCH_OPTIONS)

report:
	@scripts/need python3:python3
	@scripts/need --optional /usr/include/infiniband/verbs.h:libibverbs-dev g++:g++
	@$(MAKE) suites
	@scripts/need-torchrun $(BUILD)
	@python3 -B bench/report.py --build $(BUILD) $(addprefix --mpi ,$(MPI)) $(REPORT_OPTIONS)

abi-baseline: all
	@scripts/check-abi --renew $(BUILD)

lint: suites
	@scripts/lint $(BUILD)

install: all
	@cmake --install $(BUILD) --prefix $(PREFIX)

deb: all
	@scripts/need dpkg-shlibdeps:dpkg-dev file:file
	@cd $(BUILD) && cpack

clean:
	rm -rf $(BUILD)

# Inspect every board against a template, and measure what changed between two scans.
#   make -f docs/examples/Makefile -k -j4
DATA ?= sample_data
OUT ?= results

BOARDS := $(wildcard $(DATA)/boards/*.png)

.PHONY: all inspect measure
all: inspect measure
inspect: $(BOARDS:$(DATA)/boards/%.png=$(OUT)/%.passed)
measure: $(OUT)/cells_mask.tif $(OUT)/head_mask.tif

# The target is the stamp, so a defective board fails on every run and keeps its mask.
$(OUT)/%.passed: $(DATA)/board_template.png $(DATA)/boards/%.png | $(OUT)
	brightcli detect $^ -o $(OUT)/$*_defects.png --fail-regions 0 --stamp $@ -q

$(OUT)/%_map.tif: $(DATA)/%_before.tif $(DATA)/%_after.tif | $(OUT)
	brightcli subtract $^ -o $@ -q

$(OUT)/%_fused.tif: $(OUT)/%_map.tif
	brightcli fuse $< -o $@ -q

$(OUT)/%_mask.tif: $(OUT)/%_fused.tif
	brightcli threshold $< -o $@ --min-size 5 --regions $(OUT)/$*_regions.csv -q

$(OUT):
	mkdir -p $@

# Keep the intermediate maps.
.SECONDARY:

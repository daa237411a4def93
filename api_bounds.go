package main

import (
	"bytes"
	"cmp"
	"iter"
	"slices"
	"strconv"
	"strings"
)

// This file computes the upper bound of a request's token usage and lowers its output limit. It reads the upstream
// request body in any API's format.

// A requestBounds contains the upper bounds of token usage that are derived from a request body.
type requestBounds struct {
	textTokens, fileTokens int64 // textTokens and fileTokens are the two components of the input token count.
	outputLimit            int64 // outputLimit applies to each choice; 0 means no limit.
	choiceCount            int64
	surcharges             surcharges
}

const (
	// Prose averages four bytes per token; code and JSON average about three.
	minBytesPerToken = 3
	// maxTokensPerPage is the token count of a large image, or of one PDF page including its text and its rendered
	// image.
	maxTokensPerPage = 5000
	maxChoiceCount   = 1 << 20
)

func computeRequestBounds(body []byte, field limitField) requestBounds {
	b := requestBounds{outputLimit: field.readLimit(body), choiceCount: 1}
	for key, valueSpan := range iterateMembers(body) {
		value := valueSpan.slice(body)
		b.surcharges.readMember(key, value)
		switch string(key) {
		case "n", "best_of":
			b.choiceCount = max(b.choiceCount, parseClampedCount(maxChoiceCount, value))
		case "generationConfig", "generation_config":
			count := findMemberValue(value, "candidateCount", "candidate_count")
			b.choiceCount = max(b.choiceCount, parseClampedCount(maxChoiceCount, count))
		}
	}
	b.surcharges.readContent(body, field == maxTokensField)

	textBytes := len(body)
	for file := range findAttachments(body) {
		textBytes -= len(file.encoded)
		b.fileTokens += file.estimateMaxTokens()
		b.surcharges.mediaInput = true
	}
	b.textTokens = int64(textBytes+minBytesPerToken-1) / minBytesPerToken
	return b
}

// parseClampedCount parses value as a number and clamps it to the range 0 to maxCount. It returns 0 if value is not a
// number.
func parseClampedCount(maxCount float64, value []byte) int64 {
	count, _ := strconv.ParseFloat(string(value), 64)
	return int64(min(max(count, 0), maxCount))
}

const pdfBase64Prefix = "JVBERi"

// fileSignatures are the base64 prefixes of PNG, JPEG, GIF, WebP and PDF, for a file without a declared media type. The
// JPEG prefix has two forms, because some JSON encoders escape slashes.
var fileSignatures = []string{"iVBORw0KGg", "/9j/", `\/9j\/`, "R0lGOD", "UklGR", pdfBase64Prefix}

// An inlineFile is a base64-encoded file in a request body.
type inlineFile struct {
	mediaType string // mediaType is the declared type in lower case, or "" if the request declares none.
	encoded   []byte
}

// findAttachments yields each inline image, PDF, audio and video file in body.
func findAttachments(body []byte) iter.Seq[inlineFile] {
	return func(yield func(inlineFile) bool) {
		var key []byte
		var file inlineFile // The media type may precede or follow the data in its object.
		flush := func() bool {
			complete := file
			file = inlineFile{}
			return !complete.isMedia() || yield(complete)
		}
		for rest := body; ; {
			start := bytes.IndexByte(rest, '"')
			end := -1
			if start >= 0 {
				end = skipString(rest, start)
			}
			if end < 0 {
				flush()
				return
			}
			text := rest[start+1 : end-1]
			rest = rest[skipSpace(rest, end):]
			if peekByte(rest, 0) == ':' {
				key = text
				continue
			}
			file.addField(key, text)
			isComplete := peekByte(rest, 0) != ',' || string(key) == "images" ||
				file.encoded != nil && file.mediaType != ""
			if isComplete && !flush() {
				return
			}
		}
	}
}

// addField records a data URL, the data or media type field of Anthropic and Gemini, Converse's bytes, or an entry
// of Ollama's images. A data URL in a text field is not an attachment, because the model reads it as text.
func (f *inlineFile) addField(key, value []byte) {
	switch string(key) {
	case "text", "content", "input", "output", "prompt", "system", "instructions":
		return
	case "media_type", "mime_type", "mimeType":
		f.mediaType = string(bytes.ToLower(value))
		return
	case "format": // OpenAI's input_audio declares its type in this field.
		if slices.Contains([]string{"wav", "mp3", "aiff", "aac", "ogg", "flac", "m4a", "pcm16"}, string(value)) {
			f.mediaType = "audio/" + string(value)
		}
		return
	case "data", "file_data", "images", "bytes":
		f.encoded = value
	}
	if url, isDataURL := bytes.CutPrefix(value, []byte("data:")); isDataURL {
		if mediaType, encoded, isBase64 := bytes.Cut(url, []byte(";base64,")); isBase64 {
			f.mediaType, f.encoded = string(bytes.ToLower(mediaType)), encoded
		}
	}
}

func (f inlineFile) isMedia() bool {
	if len(f.encoded) == 0 || bytes.IndexByte(f.encoded, ' ') >= 0 {
		return false
	}
	hasSignature := slices.ContainsFunc(fileSignatures, func(prefix string) bool {
		return bytes.HasPrefix(f.encoded, []byte(prefix))
	})
	isBitmap := strings.HasPrefix(f.mediaType, "image") && !strings.Contains(f.mediaType, "svg")
	return hasSignature || isBitmap || f.isPDF() || f.isAudioOrVideo()
}

func (f inlineFile) isPDF() bool {
	return strings.HasSuffix(f.mediaType, "/pdf") || bytes.HasPrefix(f.encoded, []byte(pdfBase64Prefix))
}

func (f inlineFile) isAudioOrVideo() bool {
	return strings.HasPrefix(f.mediaType, "audio") || strings.HasPrefix(f.mediaType, "video")
}

// estimateMaxTokens returns an upper bound on the input tokens that the attachment costs.
func (f inlineFile) estimateMaxTokens() int64 {
	// Speech at 8 kbit/s costs 32 tokens a second, and video at 100 kbit/s costs 300.
	const minMediaBytesPerToken = 32
	switch {
	case f.isPDF():
		return estimatePageCount(f.encoded) * maxTokensPerPage
	case f.isAudioOrVideo():
		return max(int64(len(f.encoded)*3/4/minMediaBytesPerToken), maxTokensPerPage)
	}
	return maxTokensPerPage
}

// estimatePageCount returns 1 for an image and the page count for a PDF. If the PDF stores its page objects in
// compressed streams, the count is estimated from the file size.
func estimatePageCount(encoded []byte) int64 {
	const minBytesPerPage = 10 << 10
	pdf, _ := decodeBase64(jsonText(encoded).unescape())
	pageCount := 0
	for _, marker := range []string{"/Type /Page", "/Type/Page"} {
		pageCount += bytes.Count(pdf, []byte(marker)) - bytes.Count(pdf, []byte(marker+"s"))
	}
	return int64(cmp.Or(pageCount, len(encoded)*3/4/minBytesPerPage+1))
}

// A limitField identifies the JSON field that contains an endpoint's output limit. Servers ignore a limit that uses
// another endpoint's field name.
type limitField struct {
	parent      string // parent is "" for a top-level field.
	name, alias string
	minLimit    int64
}

func (f limitField) normalizeParentName() string { return strings.ReplaceAll(f.parent, "_", "") }

// readLimit returns the output limit in object, or 0 if there is none. If both name and alias are set, it returns the
// larger value, because the field that takes precedence depends on the server.
func (f limitField) readLimit(object []byte) int64 {
	var limit, aliasLimit int64
	for key, valueSpan := range iterateMembers(object) {
		switch value := valueSpan.slice(object); {
		case f.parent != "":
			if matchesAnyCase(key, f.normalizeParentName()) {
				limit = limitField{name: f.name, alias: f.alias}.readLimit(value)
			}
		case string(key) == f.name:
			limit = parseClampedCount(maxUsageCount, value)
		case string(key) == f.alias && f.alias != "":
			aliasLimit = parseClampedCount(maxUsageCount, value)
		}
	}
	return max(limit, aliasLimit)
}

// applyOutputLimit lowers each output limit in body to limit, or adds the field if it is missing, and lowers the
// thinking budget below limit. It returns nil if body is not valid JSON.
func applyOutputLimit(body []byte, field limitField, limit int64) []byte {
	source := trimBOM(body)
	request, err := parseJSON(source)
	if err != nil {
		return nil
	}
	var e bodyEditor
	limitText := strconv.FormatInt(limit, 10)
	container := request
	if field.parent != "" {
		container = request.getAnyCase(field.normalizeParentName())
	}
	hasLimit := false
	for member := range container.members() {
		name, requestedLimit := string(member.name()), member.int()
		if name == field.name || name == field.alias && name != "" && requestedLimit > 0 {
			hasLimit = true
			if requestedLimit <= 0 || requestedLimit > limit {
				e.replace(member, limitText)
			}
		}
	}
	newMember := `"` + field.name + `":` + limitText
	switch {
	case hasLimit:
	case container.isObject():
		e.addMember(container, newMember)
	default:
		e.addMember(request, `"`+field.parent+`":{`+newMember+"}")
	}
	lowerThinkingBudget(&e, request, limit)
	return e.apply(source)
}

// lowerThinkingBudget reduces a thinking budget that would consume all of limit, so that half of the output remains
// for the response text.
func lowerThinkingBudget(e *bodyEditor, request jsonValue, limit int64) {
	const minClaudeBudget, minGeminiBudget = 1024, 512
	e.removeChildren(request, func(member jsonValue) bool {
		var budget jsonValue
		switch string(member.name()) {
		case "thinking":
			budget = member.get("budget_tokens")
		case "reasoning":
			budget = member.get("max_tokens")
		}
		if budget.int() >= limit && limit > minClaudeBudget {
			e.replace(budget, strconv.FormatInt(max(limit/2, minClaudeBudget), 10))
		}
		return budget.int() >= limit && limit <= minClaudeBudget
	})
	budget := request.getAnyCase("generationConfig").getAnyCase("thinkingConfig").getAnyCase("thinkingBudget")
	if loweredBudget := max(limit/2, minGeminiBudget); budget.int() >= limit && budget.int() > loweredBudget {
		e.replace(budget, strconv.FormatInt(loweredBudget, 10))
	}
}

/* This program prints the arguments that the C runtime parsed, as NUL-terminated UTF-8 strings. */
#include <windows.h>

int wmain(int count, wchar_t **arguments) {
	static char text[1 << 17];
	for (int i = 1; i < count; i++) {
		DWORD length = WideCharToMultiByte(CP_UTF8, 0, arguments[i], -1, text, sizeof text, NULL, NULL);
		WriteFile(GetStdHandle(STD_OUTPUT_HANDLE), text, length, &length, NULL);
	}
	return 0;
}
